package directory

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io/fs"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/internal/base/vfs"
)

// The stored names are a whole page, and then the pages that came after it:
//
//	"RHNAMES" 0x01 | frame | frame | ...
//	frame: length of Names, 4 bytes big-endian | its CRC-32, likewise | Names
//
// The frames before any that is torn or damaged are an older copy, which is brought
// up to date like any other.
const (
	namesName      = "cluster.names"
	namesMagic     = "RHNAMES\x01"
	frameHeadBytes = 8
	// minRewriteBytes is how much is appended at least before the file is written anew.
	minRewriteBytes = 1 << 20
)

var errDamagedNames = errors.New("the file is cut short or damaged")

type namesFile struct {
	fs   vfs.FS
	path string
	// size is zero if the file cannot be appended to. wholeSize is its size with only the first frame.
	size, wholeSize int
}

// read returns what it could read, even with an error.
func (f *namesFile) read() (*table, error) {
	t := newTable()
	data, err := vfs.ReadFile(f.fs, f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return t, nil
	} else if err != nil {
		return t, err
	}
	rest, ok := bytes.CutPrefix(data, []byte(namesMagic))
	for ok && len(rest) > 0 {
		var page directorypb.Names
		if rest, ok = cutFrame(rest, &page); ok {
			if t.merge(&page); page.Whole {
				f.wholeSize = len(data) - len(rest)
			}
			t.trim()
		}
	}
	if !ok {
		return t, errDamagedNames
	}
	f.size = len(data)
	return t, nil
}

func cutFrame(data []byte, page *directorypb.Names) (rest []byte, ok bool) {
	if len(data) < frameHeadBytes {
		return nil, false
	}
	length, sum, data := binary.BigEndian.Uint32(data), binary.BigEndian.Uint32(data[4:]), data[frameHeadBytes:]
	// No page is empty, so zeros are no frame.
	if length == 0 || uint64(length) > uint64(len(data)) || crc32.ChecksumIEEE(data[:length]) != sum {
		return nil, false
	}
	return data[length:], proto.Unmarshal(data[:length], page) == nil
}

func appendFrames(data []byte, pages ...*directorypb.Names) ([]byte, error) {
	for _, page := range pages {
		body, err := proto.Marshal(page)
		if err != nil {
			return nil, err
		}
		data = binary.BigEndian.AppendUint32(data, uint32(len(body)))
		data = append(binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(body)), body...)
	}
	return data, nil
}

// add stores a page that is about to be merged into t.
func (f *namesFile) add(t *table, page *directorypb.Names) error {
	if f.size == 0 || f.size > 2*f.wholeSize+minRewriteBytes {
		return f.rewrite(t.whole(), page)
	}
	at := f.size
	f.size = 0
	data, err := appendFrames(nil, page)
	if err != nil {
		return err
	}
	file, err := f.fs.Open(f.path)
	if err != nil {
		return err
	}
	if _, err = file.WriteAt(data, int64(at)); err == nil {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err == nil {
		f.size = at + len(data)
	}
	return err
}

// rewrite leaves the old file or the new one after a crash.
func (f *namesFile) rewrite(pages ...*directorypb.Names) error {
	f.size = 0
	data, err := appendFrames([]byte(namesMagic), pages...)
	if err == nil {
		err = vfs.WriteAtomic(f.fs, f.path, data)
	}
	if err == nil {
		f.size, f.wholeSize = len(data), len(data)
	}
	return err
}
