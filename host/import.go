package host

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/base/numbering"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/export"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/registry"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/results"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/internal/net/mesh"
	"github.com/rafthost/raft-host/shard"
)

const (
	importCall = "host/import"
	imageCall  = "host/image"

	// maxImportedIndex bounds an imported index and term, so that they and the numbers of
	// commands have room to rise.
	maxImportedIndex = numbering.MaxIndex / 4
)

// Import creates a shard from a stream that [Shard.Export] wrote, in this cluster or another.
// An empty Kind and nil Params in the spec stand for those of the exported shard. The new
// shard's indexes, terms and times go on from the export's, and it remembers no results.
//
// Import first stores the whole stream on this host's disk, and refuses a damaged one with
// [shard.ErrBadExport] before it changes anything. It returns once a majority of the voters,
// and all that are live, have restored the snapshot. No replica ever serves less than all
// of it. If the state machine's Restore fails, the error is a [shard.ErrReplicaFailed],
// and the shard is of no use but to [Host.Remove].
//
// The rest is as for [Host.Create], with the snapshot as part of the spec. So any host may
// repeat the call with the same stream, which finishes the work or changes nothing, and an ID
// that was created otherwise is a [shard.ErrIDTaken]. Create itself, given an imported
// shard's spec, only waits for that shard. Import needs level 2.
func (h *Host) Import(ctx context.Context, spec Spec, r io.Reader) error {
	if err := h.copies.begin(ctx, h.copies.imports, "importing"); err != nil {
		return err
	}
	defer h.copies.imports.Release(1)
	in, err := export.NewReader(r)
	if err != nil {
		return err
	}
	if spec.Kind = cmp.Or(spec.Kind, in.Header.GetKind()); spec.Params == nil {
		spec.Params = in.Header.GetParams()
	}
	return h.copies.importShard(ctx, spec, in.Header, in)
}

// ImportSnapshot is [Host.Import] for the bytes that the state machine's own Restore reads,
// such as a snapshot from another Raft library. They have no checksum, so the reader must
// fail unless they are whole. Every command of the new shard has an index above index.
func (h *Host) ImportSnapshot(ctx context.Context, spec Spec, index uint64, r io.Reader) error {
	if err := h.copies.begin(ctx, h.copies.imports, "importing"); err != nil {
		return err
	}
	defer h.copies.imports.Release(1)
	table := results.New(codec.ShardSpec{})
	table.Clock(1) // a time of zero would mark a shard that was never written to
	return h.copies.importShard(ctx, spec, &wire.ExportHeader{Index: index, Table: codec.AppendSized(nil, table.Append(nil))}, r)
}

func (c *copies) importShard(ctx context.Context, spec Spec, header *wire.ExportHeader, data io.Reader) error {
	h, digest := c.host, sha256.New()
	digest.Write(codec.AppendSized(binary.AppendUvarint(binary.AppendUvarint(nil, header.GetIndex()), header.GetTerm()), header.GetClaim()))
	image, err := h.engine.StageImage(spec.ID, io.TeeReader(io.MultiReader(bytes.NewReader(header.GetTable()), contextReader{ctx, data}), digest))
	if err != nil {
		return fmt.Errorf("reading the snapshot of shard %d: %w", spec.ID, err)
	}
	defer c.offer(image)()
	// The header is judged only now that its checksum has matched.
	switch {
	case max(header.GetIndex(), header.GetTerm()) > maxImportedIndex:
		return fmt.Errorf("shard %d: the snapshot's index or term is %w: the limit is 2^46", spec.ID, shard.ErrTooLarge)
	case header.GetAppVersion() > h.AppVersion():
		return fmt.Errorf("the export is from version %d of the application, and this cluster is at %d: %w",
			header.GetAppVersion(), h.AppVersion(), shard.ErrNeedsUpgrade)
	}
	specs, err := h.checkSpecs(ctx, []Spec{spec})
	if err != nil {
		return h.withNames(err)
	}
	specs[0].Imported = registry.Digest(digest.Sum(nil))
	start := codec.Snapshot{Image: image, Claim: header.GetClaim()}
	start.Meta.Position = raft.Position{Index: max(header.GetIndex(), raft.Origin.Index+1), Term: header.GetTerm() + engine.TermGap}
	return h.create(ctx, specs, func(ctx context.Context, specs []codec.NewShard, held map[shard.ID]engine.Holding) (*founding, error) {
		f, err := h.planByRegistry(ctx, specs, held)
		if err == nil {
			f.foundAt = func(ctx context.Context, at shard.HostID) error { return c.importAt(ctx, at, f.founded[0], start) }
		}
		return f, err
	})
}

type contextReader struct {
	ctx context.Context
	r   io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.r.Read(p)
}

// offer lets the voters read a staged image, until the function that it returns deletes it.
func (c *copies) offer(image codec.Image) (withdraw func()) {
	if image.File == "" {
		return func() {}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.images[image.File] = image
	return func() {
		c.host.engine.RemoveImage(image)
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.images, image.File)
	}
}

// importAt has one voter found its replica. The request is that replica's first checkpoint.
func (c *copies) importAt(ctx context.Context, at shard.HostID, s codec.NewShard, start codec.Snapshot) (err error) {
	if start.Meta.Config, err = raft.FirstConfig(s.Voters); err != nil {
		return err
	}
	start.Meta.Config.Level = s.Limits.Level
	start.Spec = codec.ShardSpec{
		Kind: s.Kind, Params: s.Params, MaxClients: s.Limits.MaxClients, MaxResultBytes: s.Limits.MaxResultBytes, Imported: s.Imported,
	}
	self, _ := start.Meta.Config.On(at)
	request := codec.AppendRecord(nil, &codec.Record{Shard: s.ID, Replica: self.Replica, Kind: codec.RecordCheckpoint, Snapshot: &start})
	return c.host.poll(ctx, func() (bool, error) {
		refusal, err := c.host.callWhileLive(ctx, at, importCall, request)
		if _, ok := errors.AsType[*mesh.HandlerError](err); ok || errors.Is(err, mesh.ErrUnreachable) {
			return false, nil
		}
		if len(refusal) > 0 {
			err = refusalOf(string(refusal))
		}
		return true, err
	})
}

// serveImport replies with the text of a refusal, and keeps errors for what is worth a retry.
func (c *copies) serveImport(ctx context.Context, from shard.HostID, request []byte) ([]byte, error) {
	var first codec.Record
	err := codec.DecodeBatchAt(request, func(r *codec.Record, _, _ int) error { first = *r; return nil })
	if err == nil && (first.Snapshot == nil || first.Snapshot.Meta.Config == nil || !first.Snapshot.Image.Exists()) {
		err = fmt.Errorf("%w: an import without a snapshot", codec.ErrMalformed)
	}
	if err == nil {
		err = c.found(ctx, from, first.Shard, *first.Snapshot)
	}
	if err == nil || ctx.Err() != nil || errors.Is(err, shard.ErrClosed) || errors.Is(err, mesh.ErrUnreachable) {
		return nil, err
	}
	return []byte(err.Error()), nil
}

// found fetches the image unless this host has the shard already, and waits until it is restored.
func (c *copies) found(ctx context.Context, from shard.HostID, id shard.ID, start codec.Snapshot) error {
	h := c.host
	held, err := h.holdings(ctx, []shard.ID{id})
	switch offered := start.Image; {
	case err != nil:
		return err
	case len(held) > 0:
		start.Image = codec.Image{}
	case offered.File == "":
		start.Image.Inline = bytes.Clone(offered.Inline)
	default:
		if start.Image, err = h.engine.StageImage(id, &imageReader{ctx: ctx, host: h, from: from, image: offered}); err != nil {
			return err
		}
		if start.Image.FileBytes != offered.FileBytes || start.Image.FileCRC != offered.FileCRC {
			h.engine.RemoveImage(start.Image)
			return fmt.Errorf("the snapshot was damaged on the disk of host %s", h.mesh.Name(from))
		}
	}
	// The keys that it claims may be those of a shard that was removed to make way for it.
	if err := h.poll(ctx, func() (bool, error) { return len(start.Claim) == 0 || !h.engine.DestroyingRemoved(), nil }); err != nil {
		h.engine.RemoveImage(start.Image)
		return err
	}
	if err := h.await(ctx, func(done func(error)) { h.engine.Import(id, start, done) }); err != nil {
		return err
	}
	return h.poll(ctx, func() (bool, error) {
		status, ok, err := h.ownStatus(ctx, id)
		if reason, _, _ := strings.Cut(status.Failure, "\n"); reason != "" {
			return true, fmt.Errorf("%w: %s", shard.ErrReplicaFailed, reason)
		}
		return !ok || status.Applied >= start.Meta.Index, err
	})
}

// ownStatus returns the status of this host's replica of a shard, if it has one.
func (h *Host) ownStatus(ctx context.Context, id shard.ID) (shard.Status, bool, error) {
	var status shard.Status
	err := h.await(ctx, func(done func(error)) {
		h.engine.VisitShard(id, func(r *replica.Replica, _ bool) {
			if r != nil {
				status = r.Status()
			}
			done(nil)
		})
	})
	if err != nil {
		return shard.Status{}, false, err
	}
	return status, status.ID != 0, nil
}

// An imageReader reads an image that another host has staged.
type imageReader struct {
	ctx    context.Context
	host   *Host
	from   shard.HostID
	image  codec.Image
	offset int64
	part   []byte
}

func (r *imageReader) Read(p []byte) (int, error) {
	if len(r.part) == 0 {
		if r.offset >= r.image.FileBytes {
			return 0, io.EOF
		}
		request, err := proto.Marshal(&wire.ImageRequest{File: r.image.File, Offset: r.offset})
		if err == nil {
			r.part, err = r.host.callWhileLive(r.ctx, r.from, imageCall, request)
		}
		if err != nil {
			return 0, err
		}
		r.offset += int64(len(r.part))
	}
	n := copy(p, r.part)
	r.part = r.part[n:]
	return n, nil
}

func (c *copies) serveImage(ctx context.Context, from shard.HostID, request []byte) ([]byte, error) {
	var q wire.ImageRequest
	if err := proto.Unmarshal(request, &q); err != nil {
		return nil, err
	}
	c.mu.Lock()
	image, ok := c.images[q.GetFile()]
	c.mu.Unlock()
	if !ok || q.GetOffset() < 0 || q.GetOffset() >= image.FileBytes {
		return nil, errors.New("the import was given up")
	}
	part := make([]byte, min(partBytes, image.FileBytes-q.GetOffset()))
	if err := c.pace(ctx, from, len(part)); err != nil {
		return nil, err
	}
	f, err := c.host.dir.fs.Open(filepath.Join(c.host.config.Dir, engine.ImageDir, image.File))
	if err != nil {
		return nil, err
	}
	_, err = io.ReadFull(io.NewSectionReader(f, q.GetOffset(), int64(len(part))), part)
	return part, errors.Join(err, f.Close())
}
