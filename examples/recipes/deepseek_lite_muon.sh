#!/usr/bin/env bash
exec python -m megalite pretrain "@$(dirname "$(readlink -f "$0")")/deepseek_lite_muon.flags" "$@"
