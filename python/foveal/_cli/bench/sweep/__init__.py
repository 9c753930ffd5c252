"""`foveal bench --random`: calls that nobody tuned for, each against its roofline."""
