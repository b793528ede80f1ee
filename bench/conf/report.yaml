defaults:
  - logger: none
  - _self_

out: null  # a study's folder, or any folder with runs in or under it
