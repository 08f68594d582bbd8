#!/bin/sh
# Makes the secrets once, and at every start gives each holder a copy of its own.
# The argument is a folder with the volumes original, server, worker, admin and grafana.
set -eu
cd "$1"
umask 077

# Each file appears whole or not at all, readable by this user's group.
put() {
  cat > "$1.new"
  chmod 640 "$1.new"
  sync "$1.new"
  mv "$1.new" "$1"
}

if [ ! -d original/hone ]; then
  rm -rf original/unfinished
  hone-server init --output_dir original/unfinished
  mv original/unfinished original/hone
fi

for holder in server worker admin; do
  for file in original/hone/"$holder"/*; do
    put "$holder/${file##*/}" < "$file"
  done
done

for name in grafana/password grafana/secret_key server/secret.key; do
  if [ ! -s "$name" ]; then
    secret=$(head --bytes 24 /dev/urandom | basenc --base64url)
    [ ${#secret} -eq 32 ]
    echo "$secret" | put "$name"
  fi
done
