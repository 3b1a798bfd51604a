package directory

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"path/filepath"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/internal/base/vfs"
)

// The stored map:
//
//	"RHMAP" 0x01 | CRC-32 of the rest, big-endian | Directory
const (
	mapName  = "cluster.map"
	mapMagic = "RHMAP\x01"
)

// readMap returns nil and no error when there is no file.
func readMap(path string) (*directorypb.Directory, error) {
	data, err := vfs.ReadFile(vfs.For(path), path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	data, ok := bytes.CutPrefix(data, []byte(mapMagic))
	if !ok || len(data) < crc32.Size || binary.BigEndian.Uint32(data) != crc32.ChecksumIEEE(data[crc32.Size:]) {
		return nil, errors.New("the file is damaged")
	}
	d := &directorypb.Directory{}
	if err := proto.Unmarshal(data[crc32.Size:], d); err != nil {
		return nil, err
	}
	return d, nil
}

// CheckFormats refuses the map and the names that a newer release has stored. Any other
// fault of those files is repaired by fetching them again.
func CheckFormats(dir string) error {
	return cmp.Or(checkFormat(filepath.Join(dir, mapName), mapMagic), checkFormat(filepath.Join(dir, namesName), namesMagic))
}

// checkFormat takes the last byte of magic to be the format.
func checkFormat(path, magic string) error {
	data, _ := vfs.ReadFile(vfs.For(path), path)
	if last := len(magic) - 1; len(data) > last && string(data[:last]) == magic[:last] && data[last] > magic[last] {
		return fmt.Errorf("%s has format %d, and this release reads %d: it was written by a newer release, so run that release", path, data[last], magic[last])
	}
	return nil
}

// writeMap leaves the old file or the new one after a crash.
func writeMap(path string, d *directorypb.Directory) error {
	body, err := proto.Marshal(d)
	if err != nil {
		return err
	}
	head := binary.BigEndian.AppendUint32([]byte(mapMagic), crc32.ChecksumIEEE(body))
	return vfs.WriteAtomic(vfs.For(path), path, append(head, body...))
}
