import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
FOLDERS = {name: ROOT / path for name, path in SETUPTOOLS["package-dir"].items() if name != "npucc"}


def test_the_package_list_equals_the_tree():
    in_tree = {
        ".".join((name, *source.parent.relative_to(folder).parts))
        for name, folder in FOLDERS.items()
        for source in folder.rglob("*.py")
    }
    assert sorted(SETUPTOOLS["packages"]) == sorted(in_tree | {"npucc"})


def test_every_data_file_is_packaged():
    for name, folder in FOLDERS.items():
        globs = ["**/*.py", "**/__pycache__/*", "**/.*", *SETUPTOOLS["package-data"].get(name, ())]
        covered = {path for glob in globs for path in folder.glob(glob)}
        assert {path for path in folder.rglob("*") if path.is_file()} <= covered
