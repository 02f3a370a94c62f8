"""The names and layouts of the libraries that torchweld replaces."""
