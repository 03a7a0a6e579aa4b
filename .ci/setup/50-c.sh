# cbindgen-web is Debian 12's name for a cbindgen that reads the 2024 edition.
apt_install build-essential cbindgen-web cmake git pkg-config python3-numpy valgrind
