"""Expected failures. The command prints them as one line and exits with status 2."""


class GraphcheckError(Exception):
    """graphcheck could not check, for the reason given."""
