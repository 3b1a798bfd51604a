package logqueue

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
)

func TestAStuckReaderLosesLinesAndIsToldHowMany(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, pipe := io.Pipe()
		w := New(pipe)
		w.OnDrop(func(n int) { fmt.Fprintln(w, "dropped", n) })
		line := strings.Repeat("x", 1023) + "\n"
		for range maxBytes/len(line) + 7 {
			fmt.Fprint(w, line)
		}
		go func() {
			w.Close()
			pipe.Close()
		}()
		got, _ := io.ReadAll(r)
		if want := strings.Repeat(line, maxBytes/len(line)) + "dropped 7\n"; string(got) != want {
			t.Errorf("read %d bytes that end in %q, want %d", len(got), got[max(0, len(got)-20):], len(want))
		}
	})
}

func TestCloseGivesUpOnAStuckReader(t *testing.T) {
	synctest.Test(t, func(*testing.T) {
		r, pipe := io.Pipe()
		defer r.Close()
		w := New(pipe)
		fmt.Fprintln(w, "never read")
		w.Close() // synctest reports a deadlock if it waits for good
	})
}

// fullDisk refuses its first writes.
type fullDisk struct {
	bytes.Buffer
	refusals int
}

func (d *fullDisk) Write(p []byte) (int, error) {
	if d.refusals--; d.refusals >= 0 {
		return 0, syscall.ENOSPC
	}
	return d.Buffer.Write(p)
}

func TestRefusedLinesAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := &fullDisk{refusals: 2}
		w := New(disk)
		w.OnDrop(func(n int) { fmt.Fprintln(w, "dropped", n) })
		for i := range 3 {
			fmt.Fprintln(w, i)
		}
		if w.Close(); disk.String() != "2\ndropped 2\n" {
			t.Errorf("the log holds %q", disk)
		}
	})
}
