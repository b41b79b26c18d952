"""Takes the place of the GPU library behind SGLang's --enable-memory-saver. It frees nothing."""

from contextlib import AbstractContextManager, nullcontext

configure_subprocess = nullcontext


class Saver:
    enabled = True

    def region(self, tag: str, enable_cpu_backup: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def pause(self, tag: str) -> None:
        print(f"no-op memory saver: pause {tag}")

    def resume(self, tag: str) -> None:
        print(f"no-op memory saver: resume {tag}")


torch_memory_saver = Saver()
