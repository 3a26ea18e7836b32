"""The error for a file that cannot be trusted."""


class DamagedFile(ValueError, OSError):
    """Also an OSError, on which `BackupAndRestore(double_checkpoint=True)` falls back to its older copy."""
