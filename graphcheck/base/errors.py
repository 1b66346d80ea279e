"""graphcheck's own exception, and helpers that follow the chain of causes of any exception."""


class GraphcheckError(Exception):
    """graphcheck could not check, for the reason given. The command prints it and exits with status 2."""


def chain_of(error: BaseException) -> list[BaseException]:
    """An error and those that led to it, since frameworks raise one error as another."""
    chain = [error]
    for link in chain:
        group = getattr(link, "exceptions", ())
        causes = (link.__cause__, link.__context__, *(group if isinstance(group, tuple) else ()))
        chain += [cause for cause in causes if isinstance(cause, BaseException) and cause not in chain]
    return chain


def text_of(error: BaseException) -> str:
    return "\n".join(f"{type(link).__name__}: {link}" for link in chain_of(error))


def tells_of_no_memory(text: str) -> bool:
    phrases = ("MemoryError", "out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return any(phrase in text for phrase in phrases)
