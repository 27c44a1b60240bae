"""The package layout. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["open_clap*", "training*"]),
        "training.configs",
        "training.slurm",
    ],
    # configs/ and slurm/ sit at the top of the checkout, where people look, and inside the wheel.
    package_dir={
        "open_clap": "open_clap",
        "training": "training",
        "training.configs": "configs",
        "training.slurm": "slurm",
    },
    package_data={
        "open_clap": ["py.typed"],
        "open_clap.kernels": ["*.cpp", "*.h"],
        "training.configs": ["*.yaml", "*.txt"],
        "training.reporting": ["*.html"],
        "training.slurm": ["*.sbatch", "*.sh"],
        "training.jobs": ["*.html"],
    },
)
