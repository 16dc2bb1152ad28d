"""The rules for what a record's keys, objects, boxes and masks mean."""
