package replica

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"path/filepath"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// syncEveryBytes keeps a large image from piling up in the page cache, where
// its final sync would hold up the log's.
const syncEveryBytes = 1 << 20

// An imageFile is an image being written. It counts for nothing until a log
// record names it, and a restart deletes those that none does.
type imageFile struct {
	shared *Shared
	file   vfs.File
	image  codec.Image
}

func (s *Shared) createImage(id shard.ID) (*imageFile, error) {
	name := fmt.Sprintf("%d-%d-%d.snap", id, s.Epoch, s.images.Add(1))
	f, err := s.FS.Create(filepath.Join(s.ImageDir, name))
	if err != nil {
		return nil, err
	}
	return &imageFile{shared: s, file: f, image: codec.Image{File: name}}, nil
}

func (f *imageFile) Write(p []byte) (int, error) {
	before := f.image.FileBytes
	n, err := f.file.WriteAt(p, before)
	f.image.FileBytes += int64(n)
	f.image.FileCRC = crc32.Update(f.image.FileCRC, castagnoli, p[:n])
	if err == nil && before/syncEveryBytes != f.image.FileBytes/syncEveryBytes {
		err = f.file.Sync()
	}
	return n, err
}

// finish makes the file durable, or deletes it if writing it failed.
func (f *imageFile) finish(err error) (codec.Image, error) {
	if err == nil {
		err = errors.Join(f.file.Sync(), f.shared.FS.SyncDir(f.shared.ImageDir))
	}
	if err = errors.Join(err, f.file.Close()); err != nil {
		f.shared.RemoveImage(f.image)
		return codec.Image{}, err
	}
	return f.image, nil
}

// SpoolImage stores an image that a peer is sending.
func (s *Shared) SpoolImage(id shard.ID, r io.Reader) (codec.Image, error) {
	f, err := s.createImage(id)
	if err != nil {
		return codec.Image{}, err
	}
	_, err = io.Copy(f, r)
	return f.finish(err)
}

// saveImage stores a view, inline if it is small.
func (s *Shared) saveImage(id shard.ID, v *view) (codec.Image, error) {
	var f *imageFile
	out := spillWriter{limit: s.InlineBytes, open: func() (_ io.Writer, err error) {
		f, err = s.createImage(id)
		return f, err
	}}
	err := out.fill(s.Context, v)
	if f != nil {
		return f.finish(err)
	}
	return codec.Image{Inline: out.inline}, err
}

// RemoveImage deletes an image's file. One that cannot be deleted now goes at
// the next restart.
func (s *Shared) RemoveImage(image codec.Image) {
	if image.File != "" {
		_ = s.FS.Remove(filepath.Join(s.ImageDir, image.File))
	}
}

// DiscardImage is RemoveImage on the job pool, for a worker, which must not wait.
func (s *Shared) DiscardImage(image codec.Image) {
	if image.File != "" {
		s.Jobs.Push(func() { s.RemoveImage(image) })
	}
}

// load replaces the state with an image. A file is checked whole first, so that
// the state machine never sees damaged bytes.
func (m *Machine) load(snapshot codec.Snapshot) error {
	if err := checkLevel(snapshot.Meta.Config); err != nil {
		return err
	}
	if snapshot.Image.File == "" {
		return m.loadFrom(bytes.NewReader(snapshot.Image.Inline), snapshot)
	}
	path := filepath.Join(m.shared.ImageDir, snapshot.Image.File)
	f, err := m.shared.FS.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }() // it was only read
	contents := func() io.Reader { return hostReader{m.shared, io.NewSectionReader(f, 0, snapshot.Image.FileBytes)} }
	sum := crc32.New(castagnoli)
	if n, err := io.Copy(sum, contents()); err != nil {
		return err
	} else if n != snapshot.Image.FileBytes || sum.Sum32() != snapshot.Image.FileCRC {
		return fmt.Errorf("%s is damaged: move the shard off this host and back to rebuild the replica", path)
	}
	return m.loadFrom(bufio.NewReaderSize(contents(), int(min(bufferBytes, snapshot.Image.FileBytes))), snapshot)
}

// A hostReader fails once the host stops.
type hostReader struct {
	shared *Shared
	r      io.Reader
}

func (r hostReader) Read(p []byte) (int, error) {
	if err := r.shared.Context.Err(); err != nil {
		return 0, err
	}
	return r.r.Read(p)
}

type byteReader interface {
	io.Reader
	io.ByteReader
}

func (m *Machine) loadFrom(r byteReader, snapshot codec.Snapshot) error {
	size, err := binary.ReadUvarint(r)
	if err != nil {
		return err
	}
	var table bytes.Buffer
	if _, err := io.CopyN(&table, r, int64(size)); err != nil {
		return err
	}
	m.monitor.enter(methodRestore)
	if err := errors.Join(m.table.Load(table.Bytes()), m.open()); err != nil {
		return err
	}
	if err := m.state.Restore(monitoredReader{r, m.monitor}); err != nil {
		return err
	}
	m.moveTo(snapshot.Meta)
	if m.durable == nil {
		return nil
	}
	m.marks = marks{}
	_, err = m.commitMark(nil, nil)
	return err
}
