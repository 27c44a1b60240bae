"""Answer the questions of the scripts in slurm/, which sbatch copies away from their folder."""

import sys

from open_clap.errors import InputError
from training.distributed.launcher import slurm_endpoint
from training.settings.installation import shipped_folder

if __name__ == "__main__":
    try:
        asks_endpoint = sys.argv[1:] == ["endpoint"]
        print("{}:{}".format(*slurm_endpoint()) if asks_endpoint else shipped_folder("slurm"))
    except InputError as error:
        sys.exit(f"error: {error}")
