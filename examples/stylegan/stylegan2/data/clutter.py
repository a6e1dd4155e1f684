"""What systems and programs keep among people's pictures: thumbnails, previews, trash and backups."""

import re

_NAMES = (
    r"\.[^/]+",  # macOS, Linux desktops, Android, Syncthing, Picasa, ZFS, git and Jupyter
    r"__MACOSX|Network Trash Folder|Temporary Items",
    r"\$RECYCLE\.BIN|(?-i:RECYCLER|RECYCLED)|System Volume Information|FOUND\.\d{3}|(eh)?thumbs(_vista)?\.db",
    r"lost\+found|~snapshot",  # Linux, NetApp
    r"@eaDir|@tmp|@sharebin|@SynologyDrive|#recycle|#snapshot|SYNO(PHOTO|FILE)_THUMB.*",  # Synology
    r"@Recycle|@Recently-Snapshot|@__thumb|@Transcode",  # QNAP
    r".*\.lrdata|CaptureOne|iPod Photo Cache|.*\.thm|THMBNL",  # photo programs and cameras
    r".*\.(photoslibrary|photolibrary|aplibrary)/(?!(originals|Masters)(/|$))[^/]+",  # Apple keeps many sizes of each
)
_CLUTTER = re.compile(rf"(?:^|/)(?:{'|'.join(name.replace('.*', '[^/]*') for name in _NAMES)})(?:/|$)", re.IGNORECASE)
# These may also be classes, of hand signs or of waste, so they are only pointed out.
_SUSPECT = re.compile(r"(?:^|/)_*(?:thumb(?:nail)?s?|previews?|trash(?:box)?|recycle bin|cache)/", re.IGNORECASE)


def is_clutter(name: str) -> bool:
    """`name` is a file's or a folder's path from the top of the data, with forward slashes."""
    return _CLUTTER.search(name) is not None


def may_be_clutter(name: str) -> bool:
    return _SUSPECT.search(name) is not None
