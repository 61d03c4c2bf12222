# Criteo Labs' Display Advertising Challenge, with its log in data/criteo/ beside this file. Written by:
#   clickcross init data/criteo --label c0 --no-header
format: 1
warehouse: ./warehouse/criteo

source:
  path: data/criteo
  label: c0
  header: false

features:
  c1: {type: bucket}
  c2: {type: bucket}
  c3: {type: bucket}
  c4: {type: bucket}
  c5: {type: bucket}
  c6: {type: bucket}
  c7: {type: bucket}
  c8: {type: bucket}
  c9: {type: bucket}
  c10: {type: id}
  c11: {type: bucket}
  c12: {type: bucket}
  c13: {type: bucket}
  c14: {type: id}
  c15: {type: id}
  c16: {type: id}
  c17: {type: id}
  c18: {type: id}
  c19: {type: id}
  c20: {type: id}
  c21: {type: id}
  c22: {type: id}
  c23: {type: id}
  c24: {type: id}
  c25: {type: id}
  c26: {type: id}
  c27: {type: id}
  c28: {type: id}
  c29: {type: id}
  c30: {type: id}
  c31: {type: id}
  c32: {type: id}
  c33: {type: id}
  c34: {type: id}
  c35: {type: id}
  c36: {type: id}
  c37: {type: id}
  c38: {type: id}
  c39: {type: id}
