"""The names and layouts of the libraries that torchweld replaces. Import each module by itself."""

__all__ = ["blocksparse", "deepspeed", "dlrm"]
