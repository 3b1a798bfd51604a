package pebbledb

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"math/bits"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
)

// Pebble starts afresh where it finds no manifest, takes any bad record in one for
// its end, and deletes the tables that it then has no record of. So the manifest
// is checked first.

func (db *DB) nextAfterDamage() string {
	return "undo what changed the " + db.name + "'s files, or move the data directory aside and join the cluster as a new host"
}

func (db *DB) openPebble(dir string, options *pebble.Options) (*pebble.DB, error) {
	cut, err := checkManifest(options.FS, dir)
	if cut {
		db.log.Warn("The "+db.name+"'s manifest is cut short, as by a power failure; the files that it does not list go to the folder archive",
			"dir", dir, "next", "delete that folder once every replica runs")
		archiving := options.Clone()
		archiving.Cleaner = pebble.ArchiveCleaner{}
		var first *pebble.DB
		if first, err = pebble.Open(dir, archiving); err == nil {
			err = first.Close()
		}
	}
	var opened *pebble.DB
	if err == nil {
		opened, err = pebble.Open(dir, options)
	}
	if fault := db.fault(); fault != nil {
		if err == nil {
			_ = opened.Close() // the fault is the cause of whatever this says
		}
		return nil, fault
	}
	_, refusedByDisk := errors.AsType[syscall.Errno](err)
	switch {
	case err == nil:
		return opened, nil
	case errors.Is(err, syscall.EAGAIN) || strings.Contains(err.Error(), "lock held"):
		return nil, fmt.Errorf("it is in use by another host: stop that one (%w)", err)
	case strings.Contains(err.Error(), "unknown format major version"):
		return nil, fmt.Errorf("it has a newer format: run the release that wrote it (%w)", err)
	case refusedByDisk && !errors.Is(err, fs.ErrNotExist):
		return nil, err
	}
	if table := missingTable.FindStringSubmatch(err.Error()); table != nil {
		err = fmt.Errorf("the table %s.sst is missing", table[1])
	}
	return nil, fmt.Errorf("it is damaged: %w; %s", err, db.nextAfterDamage())
}

var missingTable = regexp.MustCompile(`file (\d+) \(type sstable\) unknown`)

// corrupted hears of a bad block when a read or a compaction meets it.
func (db *DB) corrupted(info pebble.DataCorruptionInfo) {
	cause, _, _ := strings.Cut(info.Details.Error(), "\n")
	db.Fail(fmt.Errorf("%s is damaged (%s); %s", info.Path, cause, db.nextAfterDamage()))
}

// checkManifest reports whether the manifest's last record is incomplete.
func checkManifest(files vfs.FS, dir string) (cut bool, err error) {
	names, err := files.List(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	found, err := pebble.Peek(dir, files)
	switch {
	case err != nil:
		return false, err
	case !found.Exists && slices.ContainsFunc(names, func(name string) bool { return strings.HasSuffix(name, ".sst") }):
		return false, errors.New("it has tables, but the file marker.manifest.* is missing")
	case !found.Exists:
		return false, nil
	}
	f, err := files.Open(found.ManifestFilename)
	if err != nil {
		return false, err
	}
	data, err := io.ReadAll(f)
	if err := errors.Join(err, f.Close()); err != nil {
		return false, err
	}
	bad, whole := walkChunks(data)
	// The first record is synced before the file is used, and each one before the next.
	damaged := bad == 0
	for at := bad + 1; at < len(data) && !damaged; at++ {
		kind, _ := chunkAt(data, at)
		damaged = kind == chunkWhole || kind == chunkFirst
	}
	if damaged {
		return false, fmt.Errorf("%s fails its checksum at offset %d", found.ManifestFilename, bad)
	}
	return !whole, nil
}

// A manifest is in LevelDB's log format: blocks of chunks, which make up records.
//
//	| masked CRC-32C of the rest 4 | length 2 | kind 1 | bytes ... |
const (
	blockBytes       = 32 << 10
	chunkHeaderBytes = 7

	chunkWhole, chunkFirst, chunkLast = 1, 2, 4
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// walkChunks returns where the sound chunks end, and whether that is the end of
// both a record and the file.
func walkChunks(data []byte) (end int, whole bool) {
	for end < len(data) {
		if left := blockBytes - end%blockBytes; left < chunkHeaderBytes {
			end += left
			continue
		}
		kind, size := chunkAt(data, end)
		if kind == 0 {
			return end, false
		}
		end, whole = end+size, kind == chunkWhole || kind == chunkLast
	}
	return end, whole
}

// chunkAt returns a kind of zero unless a sound chunk starts at the offset.
func chunkAt(data []byte, at int) (kind byte, size int) {
	b := data[at:]
	if len(b) < chunkHeaderBytes {
		return 0, 0
	}
	kind, size = b[6], chunkHeaderBytes+int(binary.LittleEndian.Uint16(b[4:]))
	if kind == 0 || kind > chunkLast || size > len(b) ||
		bits.RotateLeft32(crc32.Checksum(b[6:size], castagnoli), -15)+0xa282ead8 != binary.LittleEndian.Uint32(b) {
		return 0, 0
	}
	return kind, size
}
