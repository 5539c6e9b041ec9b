# As table.yaml, but the label is always a number, even if it has few values.
# For your own table, add: data.path=my.csv data.label=COLUMN
# yaml-language-server: $schema=schema.json
extends: table.yaml
objective: regression
data:
  label: weight_g
