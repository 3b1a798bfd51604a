package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"iter"
	"os"
	"path/filepath"
	"sync"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/sync/semaphore"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

const (
	// maxLineBytes holds the largest key and value with every byte escaped.
	maxLineBytes = 6*(ops.MaxKeyBytes+ops.MaxValueBytes) + 1<<10
	importLanes  = 512
	importBytes  = 32 << 20 // read and not yet stored
)

func exportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "export [FILE]",
		Short: "Write every key as JSON Lines, in order",
		Long: `Write every key as JSON Lines, in order, to FILE or standard output.

FILE is replaced only once the export is whole. Keys that change meanwhile may
come as before or as after the change, unless you give --instant. That is read
like a backup: it needs the admin role, and the keys come in the order of slots.`,
		Args: cobra.MaximumNArgs(1),
	}
	prefix := cmd.Flags().String("prefix", "", "only the keys that start with this")
	instant := cmd.Flags().Bool("instant", false, "export the keys as they all were at one instant")
	return withStoreConfig(cmd, func(ctx context.Context, s *client.Client, cfg client.Config, args []string) error {
		entries := s.Entries(ctx, ops.Scan{Prefix: []byte(*prefix), Limit: ops.MaxPageEntries})
		if *instant {
			entries = entriesOfOneInstant(ctx, cfg, []byte(*prefix))
		}
		counter, exported := cmdline.NewCounter(cmd, "exporting"), 0
		export := func(w io.Writer) error {
			defer counter.Close()
			out := bufio.NewWriter(w)
			lines := cmdline.JSONLines(out)
			for entry, err := range entries {
				if entry.Version = 0; err == nil {
					err = lines.Encode(newRecord(entry, true))
				}
				if err != nil {
					return errors.Join(err, out.Flush())
				}
				exported++
				_ = counter.Add(1) // only the display can fail
			}
			return out.Flush()
		}
		var err error
		if len(args) == 0 || args[0] == "-" {
			err = export(cmd.OutOrStdout())
		} else {
			err = replaceFile(args[0], export)
		}
		if err == nil {
			fmt.Fprintln(cmd.ErrOrStderr(), "exported", cmdline.Count(exported, "key"))
		}
		return err
	})
}

// replaceFile leaves a regular file as it was unless write succeeds. It writes
// straight to anything else, such as a pipe or a link.
func replaceFile(name string, write func(io.Writer) error) error {
	if info, err := os.Lstat(name); err == nil && !info.Mode().IsRegular() {
		f, err := os.Create(name)
		if err != nil {
			return err
		}
		return errors.Join(write(f), f.Close())
	}
	f, err := os.CreateTemp(filepath.Dir(name), filepath.Base(name)+".partial-*")
	if err != nil {
		return err
	}
	if err = errors.Join(write(f), f.Sync(), f.Close()); err == nil {
		err = os.Rename(f.Name(), name)
	}
	if err != nil {
		return errors.Join(err, os.Remove(f.Name()))
	}
	return vfs.OS.SyncDir(filepath.Dir(name))
}

func importCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import [FILE]",
		Short: "Store the keys of a JSON Lines file",
		Long: `Store the keys of a JSON Lines file, or of standard input. One JSON array of
the same objects is read too.

It stops at the first bad line, with every line before it stored. Running it
again is safe. Of several lines with one key, the last wins.`,
		Args: cobra.MaximumNArgs(1),
	}
	anyExpiry := cmd.Flags().Bool("any-expiry", false, `take an "expires" as milliseconds even if it seems to be in another unit`)
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) error {
		in, err := openInput(cmd, args)
		if err != nil {
			return err
		}
		defer in.Close()
		im := &importer{store: s, counter: cmdline.NewCounter(cmd, "importing"), room: semaphore.NewWeighted(importBytes), anyExpiry: *anyExpiry}
		unit, texts := splitRecords(in, maxLineBytes)
		im.run(ctx, texts)
		var expired string
		if im.expired > 0 {
			expired = fmt.Sprintf("; %s had already expired, which removes a key", cmdline.Count(im.expired, unit))
		}
		if im.err != nil {
			return fmt.Errorf("%s %d: %w; every %[1]s before it is stored (%[4]s in all%s), and importing again is safe", unit, im.failedLine, im.err, cmdline.Count(im.stored, "key"), expired)
		}
		fmt.Fprintln(cmd.ErrOrStderr(), "imported", cmdline.Count(im.stored, "key")+expired)
		return nil
	})
}

// An importer stores lines in parallel. A key always takes the same lane, which
// keeps its lines in order.
type importer struct {
	store     *client.Client
	counter   *progressbar.ProgressBar
	room      *semaphore.Weighted
	anyExpiry bool

	mu         sync.Mutex
	stored     int
	expired    int
	failedLine int // the first that is not stored
	err        error
}

type importLine struct {
	number int
	entry  ops.Entry
}

func (l importLine) weight() int64 {
	return int64(min(len(l.entry.Key)+len(l.entry.Value), importBytes))
}

func (im *importer) run(ctx context.Context, texts iter.Seq2[[]byte, error]) {
	defer im.counter.Close()
	var lanes [importLanes]chan importLine
	var workers sync.WaitGroup
	defer workers.Wait()
	for i := range lanes {
		lanes[i] = make(chan importLine, 16)
		defer close(lanes[i])
		workers.Go(func() {
			for line := range lanes[i] {
				im.put(ctx, line)
			}
		})
	}
	seed, number := maphash.MakeSeed(), 0
	for text, err := range texts {
		if number++; err != nil {
			im.fail(number, err)
		}
		if !im.wanted(number) {
			return
		}
		// Files that were joined have a byte order mark in the middle.
		text = bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\uFEFF")))
		if len(text) == 0 {
			continue
		}
		entry, err := parseRecord(text)
		line := importLine{number, entry}
		if err == nil && !im.anyExpiry {
			err = checkExpiryUnit(entry.Expires)
		}
		if err == nil {
			_, err = (&ops.Txn{Ops: []ops.Op{{Kind: ops.Put, Key: entry.Key, Value: entry.Value}}}).Check()
		}
		if err == nil {
			err = im.room.Acquire(ctx, line.weight())
		}
		if err != nil {
			im.fail(number, err)
			return
		}
		lanes[maphash.Bytes(seed, entry.Key)%importLanes] <- line
	}
}

func (im *importer) put(ctx context.Context, line importLine) {
	defer im.room.Release(line.weight())
	if !im.wanted(line.number) {
		return
	}
	var opts client.PutOptions
	if line.entry.Expires != 0 {
		opts.Expiry = ops.Expiry{Mode: ops.Absolute, Millis: line.entry.Expires}
	}
	version, err := im.store.PutWith(ctx, line.entry.Key, line.entry.Value, opts)
	if err != nil {
		im.fail(line.number, err)
		return
	}
	_ = im.counter.Add(1) // only the display can fail
	im.mu.Lock()
	defer im.mu.Unlock()
	if version == 0 { // by the clock of the shard, which is the one that counts
		im.expired++
	} else {
		im.stored++
	}
}

// wanted reports whether a line comes before every line that has failed.
func (im *importer) wanted(number int) bool {
	im.mu.Lock()
	defer im.mu.Unlock()
	return im.err == nil || number < im.failedLine
}

func (im *importer) fail(number int, err error) {
	im.mu.Lock()
	defer im.mu.Unlock()
	if im.err == nil || number < im.failedLine {
		im.failedLine, im.err = number, err
	}
}
