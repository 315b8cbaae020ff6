"""One module or package for each subcommand of `seawall`."""
