import shutil
import subprocess

import archive
import pytest
import workbench


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in archive.tracked(workbench.PACK, "--cached", "--others", "--exclude-standard"):
        if (workbench.PACK / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(workbench.PACK / name, folder / name)
    for step in (("init", "-q"), ("add", "."), ("commit", "-qm", "The pack")):
        subprocess.run(("git", "-c", "user.name=test", "-c", "user.email=", *step), cwd=folder, check=True)
    return folder
