# ruff: noqa: F401, I001
from megalite.checkpoint.resume import ResumeSource  # SHIM
from megalite.checkpoint.resume import agree_on_resume_source  # SHIM
from megalite.checkpoint.resume import find_resume_source  # SHIM
