package cluster

import (
	"bytes"
	"errors"
	"io"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/shard"
)

var errNewerCommand = errors.New("the directory has a command from a newer version")

// directory is the state machine of [DirectoryID].
type directory struct{ state *directorypb.Directory }

func newDirectory(shard.Info) (shard.StateMachine, error) {
	return &directory{&directorypb.Directory{}}, nil
}

func (d *directory) Apply(commands []shard.Command) error {
	for i := range commands {
		var c directorypb.Command
		err := proto.Unmarshal(commands[i].Data, &c)
		if err != nil {
			return err
		}
		switch kind := c.Kind.(type) {
		case *directorypb.Command_Found:
			d.found(kind.Found)
		case *directorypb.Command_Open:
			if !d.state.Open {
				d.state.Open = true
				d.state.Version++
			}
		case *directorypb.Command_Assign:
			commands[i].Result, err = proto.Marshal(d.assign(kind.Assign))
		case *directorypb.Command_Split:
			d.split(kind.Split)
		case *directorypb.Command_Policy:
			err = d.setPolicy(kind.Policy)
		default:
			err = errNewerCommand
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (d *directory) found(first *directorypb.Directory) {
	if d.state.Version != 0 {
		return
	}
	d.state = first
	if first.Open {
		return // a recovery's: its shards exist already, and keep their IDs
	}
	first.Version, first.NextShard, first.Placement.Version = 1, 1, 1
	for _, space := range first.Spaces {
		for _, s := range space.Shards {
			s.Id, s.Placement.Version = first.NextShard, 1
			first.NextShard++
		}
	}
}

func (d *directory) assign(changes *directorypb.Assignments) *directorypb.Assignments {
	if changes.IfPolicy != nil && changes.GetIfPolicy() != d.state.Policy.GetVersion() {
		return &directorypb.Assignments{}
	}
	placements := map[uint64]**directorypb.Placement{uint64(DirectoryID): &d.state.Placement}
	for _, space := range d.state.Spaces {
		for _, s := range space.Shards {
			// The controller, which alone sets IfPolicy, waits for a split to end. The
			// child then inherits the mark of any move that it may have missed.
			if s.Split == nil || changes.IfPolicy == nil {
				placements[s.Id] = &s.Placement
			}
		}
	}
	d.state.Version++
	undo := &directorypb.Assignments{}
	for _, a := range changes.List {
		p := placements[a.Shard]
		if p == nil || a.IfVersion != 0 && a.IfVersion != (*p).Version {
			continue
		}
		undo.List = append(undo.List, &directorypb.Assignment{Shard: a.Shard, Placement: *p, IfVersion: d.state.Version})
		a.Placement.Version = d.state.Version
		*p = a.Placement
	}
	return undo
}

func (d *directory) setPolicy(change *directorypb.PolicyChange) error {
	if d.state.Policy == nil {
		d.state.Policy = &directorypb.Policy{}
	}
	p := d.state.Policy
	switch kind := change.Kind.(type) {
	case *directorypb.PolicyChange_Manual:
		p.Manual = kind.Manual
	case *directorypb.PolicyChange_Replicas:
		d.state.Replicas = kind.Replicas
	case *directorypb.PolicyChange_Drain:
		if !slices.Contains(p.Draining, kind.Drain) {
			p.Draining = append(p.Draining, kind.Drain)
		}
	case *directorypb.PolicyChange_Undrain:
		p.Draining = slices.DeleteFunc(p.Draining, func(id uint64) bool { return id == kind.Undrain })
	default:
		return errNewerCommand
	}
	d.state.Version++
	p.Version = d.state.Version
	return nil
}

func (d *directory) Query(query []byte) ([]byte, error) { return answer(d.state, query) }

// answer serves a query for the directory's replicas and for stored maps alike.
func answer(d *directorypb.Directory, query []byte) ([]byte, error) {
	var q directorypb.Query
	if err := proto.Unmarshal(query, &q); err != nil || d.Version <= q.NewerThan {
		return nil, err
	}
	return proto.Marshal(d)
}

func (d *directory) Snapshot() (shard.Snapshot, error) {
	data, err := proto.MarshalOptions{Deterministic: true}.Marshal(d.state)
	return directorySnapshot{bytes.NewReader(data)}, err
}

type directorySnapshot struct{ *bytes.Reader }

func (directorySnapshot) Close() error { return nil }

func (d *directory) Restore(r io.Reader) error {
	data, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	return proto.Unmarshal(data, d.state)
}
