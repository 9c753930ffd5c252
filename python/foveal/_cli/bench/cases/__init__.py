"""The kinds of measurement, and the catalogue of named cases."""
