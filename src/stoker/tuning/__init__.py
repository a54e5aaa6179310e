"""`stoker tune`: tries levers on an unedited script, and keeps those that are measured to make it faster."""
