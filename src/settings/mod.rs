//! oslo-style INI files and flags as typed settings.
