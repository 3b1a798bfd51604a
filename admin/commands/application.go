package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/operator/backup"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// uploadBytes is how much of a backup one message of a restore carries.
const uploadBytes = 256 << 10

func printApplication(cmd *cobra.Command, done string, a *backup.Application) error {
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "%s %s (%s)\n", done, cmdline.Count(a.Shards(), "shard"), cmdline.ByteSize(uint64(a.Bytes)))
	return err
}

// backUpApplication starts again if its host fails, as many times as there are endpoints.
func (o operator) backUpApplication(ctx context.Context, cmd *cobra.Command, dir string) error {
	a, err := backup.WriteApplication(dir, func(restart func() (io.Writer, error)) (err error) {
		for range o.pool.Endpoints() {
			var w io.Writer
			if w, err = restart(); err != nil {
				break
			}
			err = o.once(ctx, func(api applicationAPI) error { return download(ctx, api, w) })
			if failure, remote := errors.AsType[apiconv.RemoteError](err); !remote || !failure.Temporary() || ctx.Err() != nil {
				break
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	return printApplication(cmd, "backed up", a)
}

func download(ctx context.Context, api applicationAPI, w io.Writer) error {
	stream, err := api.Backup(ctx, &rafthostv1.BackupRequest{})
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }() // the backup's checksum says whether it is whole
	for {
		res, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if _, err := w.Write(res.GetData()); err != nil {
			return err
		}
	}
}

func (o operator) restoreApplication(ctx context.Context, cmd *cobra.Command, path string, onlyCheck bool) error {
	a, err := backup.CheckApplication(path)
	if err != nil {
		return fmt.Errorf("nothing was loaded: %w", err)
	} else if onlyCheck {
		return printApplication(cmd, "checked", a)
	}
	if err := o.requireProgram(ctx, false); err != nil {
		return fmt.Errorf("nothing was loaded: %w", err)
	}
	err = o.change(ctx, func(api applicationAPI) error { return upload(ctx, api, a) })
	switch _, local := errors.AsType[*fs.PathError](err); {
	case local || errors.Is(err, shard.ErrOutcomeUnknown):
		return fmt.Errorf("%w; the same command finishes an interrupted restore", err)
	case err != nil:
		return fmt.Errorf("nothing was loaded: %w", err)
	}
	return printApplication(cmd, "restored", a)
}

func upload(ctx context.Context, api applicationAPI, a *backup.Application) error {
	summary, err := a.Encode()
	if err != nil {
		return err
	}
	in, err := os.Open(a.Path)
	if err != nil {
		return err
	}
	defer func() { _ = in.Close() }() // it was only read
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := api.Restore(ctx)
	if err != nil {
		return err
	}
	// Sending fails once the host has answered, and the answer says why.
	buffer := make([]byte, uploadBytes)
	for req := (&rafthostv1.RestoreRequest{Summary: summary}); stream.Send(req) == nil; {
		n, err := in.Read(buffer)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		req = &rafthostv1.RestoreRequest{Data: buffer[:n]}
	}
	_, err = stream.CloseAndReceive()
	return err
}
