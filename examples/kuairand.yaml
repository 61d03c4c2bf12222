# KuaiRand-Pure (Kuaishou; Gao et al. 2022) from its three files, which go in data/kuairand/ beside this one.
warehouse: ./warehouse/kuairand

source:
  path: data/kuairand/log.csv.gz
  label: is_click
  time: time_ms
  timezone: Asia/Shanghai
  tables:
    users: data/kuairand/user_features.csv.gz
    videos: data/kuairand/video_features.csv.gz
  # The log's other columns, such as long_view and play_time_ms, are outcomes.
  sql: |
    SELECT is_click, time_ms, tab, duration_ms, user_id, video_id,
           users.* EXCEPT (user_id), videos.* EXCEPT (video_id)
    FROM logs LEFT JOIN users USING (user_id) LEFT JOIN videos USING (video_id)

features:
  user_id:            {type: id}
  video_id:           {type: id}
  author_id:          {type: id}
  tab:                {type: id}
  tag:                {type: id, separator: ","}
  upload_type:        {type: id}
  user_active_degree: {type: id}
  duration_ms:        {type: bucket}
  register_days:      {type: bucket}
  fans_user_num:      {type: number, log: true}
  pixels:             {type: bucket, product: [server_width, server_height], buckets: 8}
  hour:               {type: time, part: hour}
  user_tab_ctr:       {type: history, of: [user_id, tab], smoothing: 10}

crosses:
  tab_x_duration: {of: [tab, duration_ms], buckets: 4096}
  tab_x_tag:      {of: [tab, tag], buckets: 8192}
