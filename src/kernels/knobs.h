#pragma once
#ifndef E_AHEAD
#define E_AHEAD 4
#endif
#ifndef E_ATONCE
#define E_ATONCE 1
#endif
#ifndef E_MAPPF
#define E_MAPPF 1
#endif
#ifndef E_IMAX
#define E_IMAX 1
#endif
#ifndef E_VWAIT
#define E_VWAIT 0
#endif
#ifndef E_L2H
#define E_L2H 0
#endif
#ifndef E_STAGES
#define E_STAGES 2
#endif
#ifndef E_SEAM
#define E_SEAM 0
#endif
#ifndef E_STORE1
#define E_STORE1 0
#endif
#ifndef E_ALL32
#define E_ALL32 0
#endif
#ifndef E_OPF
#define E_OPF 1
#endif
#ifndef E_SHARE
#define E_SHARE 0
#endif
#ifndef E_POST
#define E_POST 1
#endif
#ifndef E_REPORT
#define E_REPORT 0
#endif
#ifndef E_POLY
#define E_POLY 0
#endif
#ifndef E_STCS
#define E_STCS 0
#endif
#ifndef E_PREF
#define E_PREF 1
#endif
#ifndef E_QREL
#define E_QREL 0
#endif
