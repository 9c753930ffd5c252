"""Users' score and mask functions, traced to the small programs that the core reads."""
