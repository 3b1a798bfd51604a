// Package directory records which shard has which keys or name, and where each is wanted.
// It has the replicated state machine, and the [Client] through which a host uses it.
package directory

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"sort"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/shard"
)

const (
	// ID is the directory's own shard.
	ID shard.ID = 1 << 52
	// Kind names its state machine.
	Kind = "cluster.directory"
	// MaxFounders is the most voters that a new directory has. It is fixed, so that
	// founders whose configurations differ still create the same group.
	MaxFounders = 5
)

var errNewerCommand = errors.New("the directory has a command from a newer version")

// A machine is one replica of the directory.
type machine struct {
	state *directorypb.Directory // It has no Names.
	names *table
}

// NewMachine returns an empty replica of the directory.
func NewMachine(shard.Info) (shard.StateMachine, error) {
	return &machine{&directorypb.Directory{}, newTable()}, nil
}

func (d *machine) Apply(commands []shard.Command) error {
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
		case *directorypb.Command_Reserve:
			commands[i].Result, err = proto.Marshal(d.reserve(kind.Reserve))
		case *directorypb.Command_Adopt:
			commands[i].Result, err = proto.Marshal(d.adopt(kind.Adopt))
		case *directorypb.Command_Delete:
			commands[i].Result, err = proto.Marshal(d.delete(kind.Delete))
		case *directorypb.Command_Transition:
			d.transition(kind.Transition)
		case *directorypb.Command_Load:
			if d.state.Version == 0 {
				d.names.merge(kind.Load)
			}
		case *directorypb.Command_Restore:
			d.restore(kind.Restore)
		default:
			err = errNewerCommand
		}
		if err != nil {
			return err
		}
		d.names.trim()
	}
	return nil
}

func (d *machine) found(first *directorypb.Directory) {
	if d.state.Version != 0 {
		return
	}
	d.state = first
	if first.Open {
		return // A recovery founded it, so its shards exist already and keep their IDs.
	}
	first.Version, first.NextShard, first.Placement.Version = 1, 1, 1
	for s := range Shards(first) {
		s.Id, s.Placement.Version = first.NextShard, 1
		first.NextShard++
	}
}

func (d *machine) assign(changes *directorypb.Assignments) *directorypb.Assignments {
	if changes.IfPolicy != nil && changes.GetIfPolicy() != d.state.Policy.GetVersion() {
		return &directorypb.Assignments{}
	}
	undo := &directorypb.Assignments{}
	rest := slices.DeleteFunc(changes.List, func(a *directorypb.Assignment) bool { return d.assignNamed(a, undo) })
	if len(rest) == 0 && len(changes.List) > 0 {
		return undo // The spaces are as they were, so no host need store them again.
	}
	placements := map[uint64]**directorypb.Placement{uint64(ID): &d.state.Placement}
	for s := range Shards(d.state) {
		// The controller, which alone sets IfPolicy, waits for a split to end. The
		// child then inherits the mark of any move that it may have missed.
		if s.Split == nil || changes.IfPolicy == nil {
			placements[s.Id] = &s.Placement
		}
	}
	d.state.Version++
	for _, a := range rest {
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

func (d *machine) setPolicy(change *directorypb.PolicyChange) error {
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

func (d *machine) Query(query []byte) ([]byte, error) { return answer(d.state, d.names.changes, query) }

func (d *machine) Snapshot() (shard.Snapshot, error) {
	s := snapshot{state: proto.CloneOf(d.state)}
	if d.names.version > 0 {
		s.names = d.names.wholeLater()
	}
	return s, nil
}

type snapshot struct {
	state *directorypb.Directory
	names func() *directorypb.Names // nil if there never were any
}

func (s snapshot) WriteTo(w io.Writer) (int64, error) {
	if s.names != nil {
		s.state.Names = s.names()
	}
	data, err := proto.MarshalOptions{Deterministic: true}.Marshal(s.state)
	if err != nil {
		return 0, err
	}
	return bytes.NewReader(data).WriteTo(w)
}

func (snapshot) Close() error { return nil }

func (d *machine) Restore(r io.Reader) error {
	data, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	if err := proto.Unmarshal(data, d.state); err != nil {
		return err
	}
	d.names = newTable()
	d.names.merge(d.state.Names)
	d.state.Names = nil
	return nil
}

func (d *machine) split(step *directorypb.SplitStep) {
	space := SpaceOf(d.state, step.Kind)
	if space == nil {
		return
	}
	i := ShardIndex(space, string(step.Start))
	parent := space.Shards[i]
	switch {
	case step.Child == 0 && parent.Split == nil && string(parent.Start) != string(step.Start) && !Restoring(d.state):
		parent.Split = &directorypb.Split{Child: d.state.NextShard, Start: step.Start, ConfigIndex: step.ConfigIndex}
		d.state.NextShard++
	case step.Child == 0 || step.Child != parent.Split.GetChild():
		return
	case step.Refused:
		parent.Split = nil
	default:
		parent.Split = nil
		parent.Generation++
		parent.SplitIndex = max(parent.SplitIndex, step.Index)
		child := &directorypb.Shard{Id: step.Child, Start: step.Start, Generation: parent.Generation, Placement: proto.CloneOf(parent.Placement)}
		child.Placement.Version = d.state.Version + 1
		space.Shards = slices.Insert(space.Shards, i+1, child)
	}
	d.state.Version++
}

// SpaceOf returns the space of a kind, or nil.
func SpaceOf(d *directorypb.Directory, kind string) *directorypb.Space {
	for _, space := range d.Spaces {
		if space.Kind == kind {
			return space
		}
	}
	return nil
}

// ShardIndex returns the position in space.Shards of the shard that owns a key.
func ShardIndex(space *directorypb.Space, key string) int {
	return sort.Search(len(space.Shards), func(i int) bool { return string(space.Shards[i].Start) > key }) - 1
}
