"""What the tests share: the reference, the accuracy rule, and ways to build and run a call."""
