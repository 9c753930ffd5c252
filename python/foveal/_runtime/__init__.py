"""What every operation shares on its way to the extension module."""
