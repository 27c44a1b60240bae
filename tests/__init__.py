"""A regular package, or one of this name that some wheel installs would be found first."""
