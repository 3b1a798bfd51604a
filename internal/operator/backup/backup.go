// Package backup is the folder that holds a backup. That of the store has a dump of each
// shard, and a manifest that is written last. That of any other application has one file.
package backup

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/rafthost/raft-host/internal/base/textfile"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
)

const (
	manifestName     = "manifest.json"
	format           = 1
	maxManifestBytes = 16 << 20
)

// A Manifest lists a backup's files, in the order of their slots.
type Manifest struct {
	Format   int       `json:"format"`
	Cluster  string    `json:"cluster"`
	Started  time.Time `json:"started"`
	Finished time.Time `json:"finished"`
	// Instant reports that all the files are of one instant.
	Instant bool   `json:"instant,omitempty"`
	Files   []File `json:"files"`
}

// A File is one shard as of one index.
type File struct {
	Shard     uint64 `json:"shard"`
	Index     uint64 `json:"index"`
	FirstSlot int    `json:"first_slot"`
	LastSlot  int    `json:"last_slot"`
	Keys      int64  `json:"keys"`
	Bytes     int64  `json:"bytes"`
	SHA256    string `json:"sha256"`
}

// Totals returns the keys and the bytes in all the files.
func (m *Manifest) Totals() (keys, size int64) {
	for _, f := range m.Files {
		keys, size = keys+f.Keys, size+f.Bytes
	}
	return keys, size
}

// Digest identifies the backup by its contents, wherever its folder is.
func (m *Manifest) Digest() string {
	sum := sha256.New()
	for _, f := range m.Files {
		fmt.Fprintln(sum, f.SHA256)
	}
	return hex.EncodeToString(sum.Sum(nil))
}

func pathOf(dir string, firstSlot int) string {
	return filepath.Join(dir, fmt.Sprintf("slot-%05d.dump", firstSlot))
}

// A Source writes the dump of the shard that starts at a slot. It calls restart
// before each attempt.
type Source func(slot int, restart func() (io.Writer, error)) (shard, index uint64, err error)

// ErrStartAgain is what a Source returns to have all its dumps so far thrown away.
var ErrStartAgain = errors.New("the backup starts again")

// Write makes a backup in a folder that is new or empty, and calls wrote after each
// file. Shards only ever split, so the slot after each dump starts another, whatever
// splits come in between.
func Write(dir, cluster string, source Source, wrote func(File)) (*Manifest, error) {
	return writeFolder(dir, &Manifest{Cluster: cluster}, source, wrote)
}

// WriteInstant is Write for a source whose dumps are all of one instant.
func WriteInstant(dir, cluster string, source Source, wrote func(File)) (*Manifest, error) {
	return writeFolder(dir, &Manifest{Cluster: cluster, Instant: true}, source, wrote)
}

func writeFolder(dir string, m *Manifest, source Source, wrote func(File)) (*Manifest, error) {
	if err := claim(dir); err != nil {
		return nil, err
	}
	m.Format, m.Started = format, time.Now().UTC()
	for slot := 0; slot < ops.Slots; {
		f, err := writeFile(pathOf(dir, slot), slot, source)
		if errors.Is(err, ErrStartAgain) {
			err = os.Remove(pathOf(dir, slot))
			for _, f := range m.Files {
				err = errors.Join(err, os.Remove(pathOf(dir, f.FirstSlot)))
			}
			if m.Files, slot = nil, 0; err == nil {
				continue
			}
		}
		if err != nil {
			return nil, fmt.Errorf("the backup in %s is incomplete: at slot %d: %w", dir, slot, err)
		}
		m.Files, slot = append(m.Files, f), f.LastSlot+1
		wrote(f)
	}
	m.Finished = time.Now().UTC()
	data, err := json.MarshalIndent(m, "", "  ")
	if err := errors.Join(err, vfs.OS.SyncDir(dir)); err != nil {
		return nil, err
	}
	return m, vfs.WriteAtomic(vfs.OS, filepath.Join(dir, manifestName), append(data, '\n'))
}

// claim makes a folder, or checks that it is empty.
func claim(dir string) error {
	if err := vfs.OS.MkdirAll(dir); err != nil {
		return err
	}
	names, err := vfs.OS.List(dir)
	if err == nil && len(names) > 0 {
		err = fmt.Errorf("%s is not empty: a backup needs a folder of its own", dir)
	}
	return err
}

func writeFile(path string, slot int, source Source) (File, error) {
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return File{}, err
	}
	sent := sha256.New()
	shard, index, err := source(slot, func() (io.Writer, error) {
		sent.Reset()
		return io.MultiWriter(io.NewOffsetWriter(out, 0), sent), out.Truncate(0)
	})
	if err := errors.Join(err, out.Sync(), out.Close()); err != nil {
		return File{}, err
	}
	f, err := readFile(path, nil)
	if err == nil && (f.FirstSlot != slot || f.SHA256 != hex.EncodeToString(sent.Sum(nil))) {
		err = fmt.Errorf("%s does not read back as the dump that was asked for", path)
	}
	f.Shard, f.Index = shard, index
	return f, err
}

func readFile(path string, use func(part []byte, keys int) error) (File, error) {
	in, err := os.Open(path)
	if err != nil {
		return File{}, err
	}
	defer func() { _ = in.Close() }() // it was only read
	sum := sha256.New()
	info, err := kv.ReadDump(io.TeeReader(in, sum), use)
	if err != nil {
		return File{}, fmt.Errorf("%s: %w", path, err)
	}
	size, err := in.Seek(0, io.SeekCurrent)
	return File{FirstSlot: info.FirstSlot, LastSlot: info.LastSlot, Keys: info.Keys, Bytes: size, SHA256: hex.EncodeToString(sum.Sum(nil))}, err
}

// Check reads a whole backup, and returns its manifest if nothing is missing or damaged.
func Check(dir string) (*Manifest, error) {
	if _, err := os.Stat(dir); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, manifestName)
	text, err := textfile.Read(path, maxManifestBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s is not a whole backup: it has no %s, which is written last, and no %s", dir, manifestName, applicationName)
	} else if err != nil {
		return nil, err
	}
	m, err := parseManifest([]byte(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if err := m.Read(dir, nil); err != nil {
		return nil, fmt.Errorf("the backup is damaged or incomplete: %w", err)
	}
	return m, nil
}

func parseManifest(text []byte) (*Manifest, error) {
	// The format comes first, since a newer one may give any other field a new type.
	var head struct{ Format int }
	if err := json.Unmarshal(text, &head); err != nil {
		return nil, fmt.Errorf("damaged: %w", err)
	}
	if head.Format != format {
		return nil, fmt.Errorf("the backup has format %d, and this release reads %d", head.Format, format)
	}
	m := new(Manifest)
	if err := json.Unmarshal(text, m); err != nil {
		return nil, fmt.Errorf("damaged: %w", err)
	}
	next := 0
	for _, f := range m.Files {
		if f.FirstSlot != next || f.LastSlot < next || f.LastSlot >= ops.Slots {
			return nil, fmt.Errorf("damaged: it lists slots %d-%d where slot %d should come", f.FirstSlot, f.LastSlot, next)
		}
		next = f.LastSlot + 1
	}
	if next != ops.Slots {
		return nil, fmt.Errorf("damaged: it lists no file for slot %d", next)
	}
	return m, nil
}

// Read passes every part of the backup to use, unless that is nil, and compares
// each file with the manifest.
func (m *Manifest) Read(dir string, use func(part []byte, keys int) error) error {
	for _, want := range m.Files {
		path := pathOf(dir, want.FirstSlot)
		got, err := readFile(path, use)
		if err != nil {
			return err
		}
		if got.Shard, got.Index = want.Shard, want.Index; got != want {
			return fmt.Errorf("%s does not match its checksum or its counts in %s", path, manifestName)
		}
	}
	return nil
}
