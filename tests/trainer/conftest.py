from tests.runtime.conftest import recordings

__all__ = ["recordings"]
