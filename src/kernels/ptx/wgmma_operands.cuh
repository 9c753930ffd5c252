// Inline assembly wants every register of an accumulator spelled out, once in the text and once as an
// operand. These macros do so for the widths of wgmma that are in use: multiples of 16 up to 256
// columns, and of 8 up to 96.
#pragma once

// clang-format off
#define FOVEAL_FOUR(c, i) "+f"((c)[i]), "+f"((c)[(i) + 1]), "+f"((c)[(i) + 2]), "+f"((c)[(i) + 3])
#define FOVEAL_EIGHT(c, i) FOVEAL_FOUR(c, i), FOVEAL_FOUR(c, (i) + 4)

#define FOVEAL_OPERANDS_16(c) FOVEAL_EIGHT(c, 0)
#define FOVEAL_OPERANDS_24(c) FOVEAL_OPERANDS_16(c), FOVEAL_FOUR(c, 8)
#define FOVEAL_OPERANDS_32(c) FOVEAL_OPERANDS_16(c), FOVEAL_EIGHT(c, 8)
#define FOVEAL_OPERANDS_40(c) FOVEAL_OPERANDS_32(c), FOVEAL_FOUR(c, 16)
#define FOVEAL_OPERANDS_48(c) FOVEAL_OPERANDS_32(c), FOVEAL_EIGHT(c, 16)
#define FOVEAL_OPERANDS_56(c) FOVEAL_OPERANDS_48(c), FOVEAL_FOUR(c, 24)
#define FOVEAL_OPERANDS_64(c) FOVEAL_OPERANDS_48(c), FOVEAL_EIGHT(c, 24)
#define FOVEAL_OPERANDS_72(c) FOVEAL_OPERANDS_64(c), FOVEAL_FOUR(c, 32)
#define FOVEAL_OPERANDS_80(c) FOVEAL_OPERANDS_64(c), FOVEAL_EIGHT(c, 32)
#define FOVEAL_OPERANDS_88(c) FOVEAL_OPERANDS_80(c), FOVEAL_FOUR(c, 40)
#define FOVEAL_OPERANDS_96(c) FOVEAL_OPERANDS_80(c), FOVEAL_EIGHT(c, 40)
#define FOVEAL_OPERANDS_112(c) FOVEAL_OPERANDS_96(c), FOVEAL_EIGHT(c, 48)
#define FOVEAL_OPERANDS_128(c) FOVEAL_OPERANDS_112(c), FOVEAL_EIGHT(c, 56)
#define FOVEAL_OPERANDS_144(c) FOVEAL_OPERANDS_128(c), FOVEAL_EIGHT(c, 64)
#define FOVEAL_OPERANDS_160(c) FOVEAL_OPERANDS_144(c), FOVEAL_EIGHT(c, 72)
#define FOVEAL_OPERANDS_176(c) FOVEAL_OPERANDS_160(c), FOVEAL_EIGHT(c, 80)
#define FOVEAL_OPERANDS_192(c) FOVEAL_OPERANDS_176(c), FOVEAL_EIGHT(c, 88)
#define FOVEAL_OPERANDS_208(c) FOVEAL_OPERANDS_192(c), FOVEAL_EIGHT(c, 96)
#define FOVEAL_OPERANDS_224(c) FOVEAL_OPERANDS_208(c), FOVEAL_EIGHT(c, 104)
#define FOVEAL_OPERANDS_240(c) FOVEAL_OPERANDS_224(c), FOVEAL_EIGHT(c, 112)
#define FOVEAL_OPERANDS_256(c) FOVEAL_OPERANDS_240(c), FOVEAL_EIGHT(c, 120)

#define FOVEAL_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FOVEAL_NAMES_24 FOVEAL_NAMES_16 ", %8, %9, %10, %11"
#define FOVEAL_NAMES_32 FOVEAL_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FOVEAL_NAMES_40 FOVEAL_NAMES_32 ", %16, %17, %18, %19"
#define FOVEAL_NAMES_48 FOVEAL_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FOVEAL_NAMES_56 FOVEAL_NAMES_48 ", %24, %25, %26, %27"
#define FOVEAL_NAMES_64 FOVEAL_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FOVEAL_NAMES_72 FOVEAL_NAMES_64 ", %32, %33, %34, %35"
#define FOVEAL_NAMES_80 FOVEAL_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FOVEAL_NAMES_88 FOVEAL_NAMES_80 ", %40, %41, %42, %43"
#define FOVEAL_NAMES_96 FOVEAL_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FOVEAL_NAMES_112 FOVEAL_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FOVEAL_NAMES_128 FOVEAL_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FOVEAL_NAMES_144 FOVEAL_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FOVEAL_NAMES_160 FOVEAL_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FOVEAL_NAMES_176 FOVEAL_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FOVEAL_NAMES_192 FOVEAL_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FOVEAL_NAMES_208 FOVEAL_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FOVEAL_NAMES_224 FOVEAL_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FOVEAL_NAMES_240 FOVEAL_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FOVEAL_NAMES_256 FOVEAL_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

// X(width, the names of the seven operands that follow the accumulator)
#define FOVEAL_FOR_EACH_WIDTH(X) \
  X(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14") \
  X(24, "%12", "%13", "%14", "%15", "%16", "%17", "%18") \
  X(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22") \
  X(40, "%20", "%21", "%22", "%23", "%24", "%25", "%26") \
  X(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30") \
  X(56, "%28", "%29", "%30", "%31", "%32", "%33", "%34") \
  X(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38") \
  X(72, "%36", "%37", "%38", "%39", "%40", "%41", "%42") \
  X(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46") \
  X(88, "%44", "%45", "%46", "%47", "%48", "%49", "%50") \
  X(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54") \
  X(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62") \
  X(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70") \
  X(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78") \
  X(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86") \
  X(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94") \
  X(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102") \
  X(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110") \
  X(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118") \
  X(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126") \
  X(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
// clang-format on
