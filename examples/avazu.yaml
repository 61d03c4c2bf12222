# Avazu's 2014 Kaggle competition, with its log in data/avazu/ beside this file. Written by:
#   clickcross init data/avazu --label click --time hour
format: 1
warehouse: ./warehouse/avazu

source:
  path: data/avazu
  label: click
  time: hour
  time_format: "%y%m%d%H"
  timezone: UTC

features:
  # id is left out: a different value in every row
  C1: {type: id}
  banner_pos: {type: id}
  site_id: {type: id}
  site_domain: {type: id}
  site_category: {type: id}
  app_id: {type: id}
  app_domain: {type: id}
  app_category: {type: id}
  device_id: {type: id}
  device_ip: {type: id}
  device_model: {type: id}
  device_type: {type: id}
  device_conn_type: {type: id}
  C14: {type: id}
  C15: {type: id}
  C16: {type: id}
  C17: {type: id}
  C18: {type: id}
  C19: {type: id}
  C20: {type: id}
  C21: {type: id}
  # hour_of_day: {type: time, part: hour}
