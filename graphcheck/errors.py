"""Our own exception, and the causes of any."""


class GraphcheckError(Exception):
    """graphcheck could not check, for the reason given. The command prints it and exits with status 2."""


def chain_of(error: BaseException) -> list[BaseException]:
    """An error and those that led to it, since frameworks raise one error as another."""
    chain = [error]
    for link in chain:
        causes = (link.__cause__, link.__context__, *(link.exceptions if isinstance(link, BaseExceptionGroup) else ()))
        chain += [cause for cause in causes if cause is not None and cause not in chain]
    return chain


def text_of(error: BaseException) -> str:
    return "\n".join(map(str, chain_of(error)))
