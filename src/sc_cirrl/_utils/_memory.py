import psutil


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    """Refuse at once a request that the machine's free memory cannot hold."""
    available = psutil.virtual_memory().available
    if n_bytes > available:
        raise ValueError(f"{what} needs about {n_bytes / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB is free. {advice}")
