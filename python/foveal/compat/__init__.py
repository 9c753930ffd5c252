"""Drop-in modules for other attention libraries. Importing them patches nothing."""

from foveal.compat._install import install

__all__ = ["install"]
