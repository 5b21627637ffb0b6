#!/usr/bin/env bash
# Tries the image's scripts and the first steps of the README on a bare Debian 12. Needs root,
# debootstrap and micromamba, but no container engine.
#
#   clean_root.sh NEW_FOLDER
#
# If CCACHE_DIR is set, the root shares that compiler cache.
set -euo pipefail
work=$(realpath -m "${1:?usage: $0 NEW_FOLDER}")
cd "$(dirname "$0")/../.."
mkdir "$work"

# within ROOT COMMAND runs with mounts and processes of its own, which end with it.
within() {
  unshare --mount --pid --fork sh -ec '
    mount -t proc proc "$0/proc"
    mount --rbind /dev "$0/dev"
    mount --rbind /sys "$0/sys"
    if [ -n "$CCACHE_DIR" ]; then mount --mkdir --bind "$CCACHE_DIR" "$0/root/.cache/ccache"; fi
    exec env -i HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin JOBS="${JOBS:-$(nproc)}" \
      PIP_CERT=/etc/host.crt MAMBA_SSL_VERIFY=/etc/host.crt chroot "$0" sh -ec "$1"' "$@"
}

debootstrap --variant=minbase bookworm "$work/build" >"$work/debootstrap.log"
cp -a "$work/build" "$work/image"
cp /etc/{hosts,resolv.conf} "$work/build/etc"
cp /etc/ssl/certs/ca-certificates.crt "$work/build/etc/host.crt"
cp "$(command -v micromamba)" "$work/build/usr/local/bin"
mkdir "$work/build/source"
git archive HEAD | tar -xC "$work/build/source"

within "$work/build" 'cd /source; deploy/setup.sh; deploy/conda.sh grpc; deploy/image/build.sh cpu /out'

# What the last stage of the Dockerfile does, and then a life of the server as the image's user.
cp -a "$work/build/out/." "$work/image"
within "$work/image" 'exec setpriv --reuid 65532 --regid 65532 --clear-groups sh -ec "
  PATH=/opt/blockgemm/bin:\$PATH
  blockgemm-server --listen unix:/tmp/socket --metrics-listen 127.0.0.1:0 --store /var/lib/blockgemm &
  timeout 60 sh -c \"until [ -S /tmp/socket ]; do sleep 0.1; done\"
  blockgemm --server unix:/tmp/socket perf
  kill \$!
  wait \$!"'

within "$work/build" 'cd /source; make demo; make test'
echo "All passed. $work can be removed."
