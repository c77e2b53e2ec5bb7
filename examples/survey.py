"""What the lidar examples share: reading a survey, and the arguments that name it and the picture."""

import argparse
from pathlib import Path

import laspy
import lazrs


def parser(description: str, picture: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description.splitlines()[0])
    made.add_argument("file", type=Path, help="a LAS or LAZ file")
    made.add_argument("--out", type=_picture, default=Path(picture), help=f"default: {picture}")
    return made


def _picture(name: str) -> Path:
    path = Path(name)
    if not path.parent.is_dir() or path.suffix.lower() not in (".png", ".jpg", ".pdf", ".svg"):
        raise argparse.ArgumentTypeError(f"must be a .png, .jpg, .pdf or .svg file in an existing folder, got {path}")
    return path


def read(path: Path) -> laspy.LasData:
    try:
        survey = laspy.read(path)
    except (OSError, ValueError, laspy.LaspyException, lazrs.LazrsError) as error:
        raise SystemExit(f"{path} cannot be read as a LAS or LAZ file: {error}") from error
    if len(survey.points) != survey.header.point_count or not len(survey.points):
        raise SystemExit(f"{path} holds {len(survey.points)} points; its header promises {survey.header.point_count}")
    return survey
