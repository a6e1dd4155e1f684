"""What systems and programs keep among people's pictures: thumbnails, previews, trash and backups."""

import re

_NAMES = (
    r"\.[^/]+",  # macOS, Linux desktops, Android, Syncthing, Picasa, ZFS, git and Jupyter
    r"__MACOSX|Network Trash Folder|Temporary Items",
    r"\$RECYCLE\.BIN|(?-i:RECYCLER|RECYCLED)|System Volume Information|FOUND\.\d{3}|(eh)?thumbs(_vista)?\.db",
    r"lost\+found|~snapshot",  # Linux, NetApp
    r"@eaDir|@tmp|@sharebin|@SynologyDrive|#recycle|#snapshot|SYNO(PHOTO|FILE)_THUMB[^/]*",  # Synology
    r"@Recycle|@Recently-Snapshot|@__thumb|@Transcode",  # QNAP
    r"[@#]thumb(?:nail)?s?|files_trashbin|files_versions|_vti_cnf",  # other servers, Nextcloud, FrontPage
    r"[^/]*\.lrdata|CaptureOne|iPod Photo Cache|[^/]*\.thm|THMBNL",  # photo programs and cameras
)
_CLUTTER = re.compile(rf"(?:^|/)(?:{'|'.join(_NAMES)})(?:/|$)", re.IGNORECASE)
# Apple's libraries keep each photo in several sizes.
_NOT_ORIGINAL = re.compile(r"\.(?:photos?|ap)library/(?!(?:originals|masters)(?:/|$))", re.IGNORECASE)
# These may also be classes, of hand signs or of waste, so they are only pointed out.
_SUSPECT = re.compile(r"(?:^|/)_*(?:thumb(?:nail)?s?|previews?|trash(?:box)?|recycle bin|cache)/", re.IGNORECASE)


def is_clutter(name: str, top: str = "") -> bool:
    """Return whether it is no training image.

    `name` is a file's or a folder's path, with forward slashes, from the folder that is called `top`.
    """
    return bool(_CLUTTER.search(name) or _NOT_ORIGINAL.search(f"{top}/{name}"))


def may_be_clutter(name: str) -> bool:
    return _SUSPECT.search(name) is not None
