from torch.distributed import FileStore as file_store  # noqa: F401  # SHIM
