package hashiraft

import (
	"errors"
	"io"

	"github.com/hashicorp/raft"
)

// A snapshot writes exactly the bytes that the FSM persists.
type snapshot struct{ raft.FSMSnapshot }

var errCancelled = errors.New("the FSM cancelled its snapshot")

func (s snapshot) WriteTo(w io.Writer) (int64, error) {
	out := &sink{w: w}
	err := s.Persist(out)
	if err == nil && out.cancelled {
		err = errCancelled
	}
	return out.written, err
}

func (s snapshot) Close() error {
	s.Release()
	return nil
}

// A sink obeys whichever of Close and Cancel comes first, as [raft.FileSnapshotSink] does.
type sink struct {
	w                 io.Writer
	written           int64
	closed, cancelled bool
}

func (s *sink) Write(p []byte) (int, error) {
	n, err := s.w.Write(p)
	s.written += int64(n)
	return n, err
}

func (s *sink) ID() string { return "raft-host" }

func (s *sink) Close() error {
	s.closed = true
	return nil
}

func (s *sink) Cancel() error {
	s.cancelled = s.cancelled || !s.closed
	return nil
}
