"""`foveal bench`: named cases, each measured for foveal and its peers in the same run."""
