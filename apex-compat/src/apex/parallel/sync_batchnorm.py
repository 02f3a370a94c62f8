"""The home of Apex's `SyncBatchNorm` for builds with no extension."""

from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
