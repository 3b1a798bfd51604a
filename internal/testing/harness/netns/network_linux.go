// Package netns builds a network of Linux network namespaces for tests and
// benchmarks, and drops or delays its packets. The network has no link or route to
// the machine's own.
package netns

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
)

// ErrUnavailable means that the machine lacks a tool or the privilege.
var ErrUnavailable = errors.New("network namespaces are unavailable")

// A Network is machines on one bridge.
type Network struct {
	// Hub holds the bridge. Its own traffic is never dropped.
	Hub      *Namespace
	Machines []*Machine

	forwarder *forwarder // nil until SetLink
}

// A Machine is a namespace with a loopback interface and one address on the bridge.
type Machine struct {
	*Namespace
	IP string
}

// The addresses are from a block that is reserved for documentation.
const (
	subnet = "192.0.2."
	hubIP  = subnet + "254"
)

// New makes a network of up to 253 machines.
func New(machines int) (*Network, error) {
	for _, tool := range [][2]string{{"ip", "iproute2"}, {"nft", "nftables"}} {
		if _, err := exec.LookPath(tool[0]); err != nil {
			return nil, fmt.Errorf("%w: install %s: %w", ErrUnavailable, tool[1], err)
		}
	}
	hub, err := newNamespace()
	if err != nil {
		return nil, fmt.Errorf("%w: they need root, with CAP_SYS_ADMIN and CAP_NET_ADMIN: %w", ErrUnavailable, err)
	}
	n := &Network{Hub: hub}
	if err = n.bridge(); err != nil {
		err = fmt.Errorf("%w: they need CAP_NET_ADMIN, and a kernel with bridges and nftables: %w", ErrUnavailable, err)
	}
	for err == nil && len(n.Machines) < machines {
		err = n.addMachine()
	}
	if err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

func (n *Network) bridge() error {
	if _, err := n.Hub.run(exec.Command("nft", "list", "tables"), ""); err != nil {
		return err
	}
	_, err := n.Hub.run(exec.Command("ip", "-batch", "-"), `link add name hub type bridge
		address add `+hubIP+`/24 dev hub
		link set dev hub up
	`)
	return err
}

func (n *Network) addMachine() error {
	ns, err := newNamespace()
	if err != nil {
		return err
	}
	number := len(n.Machines) + 1
	m := &Machine{Namespace: ns, IP: fmt.Sprint(subnet, number)}
	n.Machines = append(n.Machines, m)
	plug := exec.Command("ip", "-batch", "-")
	plug.ExtraFiles = []*os.File{ns.file}
	if _, err := n.Hub.run(plug, fmt.Sprintf(`link add name port%d type veth peer name eth0 netns /proc/self/fd/3
		link set dev port%[1]d master hub up
	`, number)); err != nil {
		return err
	}
	// With segmentation offload, a rule would see and drop a whole burst as one packet.
	_, err = ns.run(exec.Command("ip", "-batch", "-"), `address add `+m.IP+`/24 dev eth0
		link set dev eth0 gso_max_segs 1 up
		link set dev lo up
	`)
	return err
}

// Close lets go of the namespaces.
func (n *Network) Close() {
	if n.forwarder != nil {
		n.forwarder.close()
	}
	_ = n.Hub.file.Close() // nothing was written
	for _, m := range n.Machines {
		_ = m.file.Close()
	}
}

// Drop makes m lose a random share of the packets from some machines, in place
// of its earlier fault, and starts its counts again. It drops them on arrival,
// since a sender is told of a drop on its own machine.
func (m *Machine) Drop(percent int, from ...*Machine) error {
	var rules strings.Builder
	for _, sender := range from {
		if percent < 100 {
			fmt.Fprintf(&rules, "ip saddr %s numgen random mod 100 >= %d counter name passed accept\n", sender.IP, percent)
		}
		fmt.Fprintf(&rules, "ip saddr %s counter name dropped drop\n", sender.IP)
	}
	_, err := m.run(exec.Command("nft", "-f", "-"), `flush ruleset
		table ip fault {
			counter passed {}
			counter dropped {}
			chain input {
				type filter hook input priority 0
				`+rules.String()+`
			}
		}
	`)
	return err
}

// Counts is what became of the packets that met a fault.
type Counts struct{ Passed, Dropped int }

// Counts reads the counters of m's fault.
func (m *Machine) Counts() (Counts, error) {
	out, err := m.run(exec.Command("nft", "--json", "list", "counters"), "")
	if err != nil {
		return Counts{}, err
	}
	var list struct {
		Nftables []struct {
			Counter struct {
				Name    string
				Packets int
			}
		}
	}
	err = json.Unmarshal(out, &list)
	packets := map[string]int{}
	for _, item := range list.Nftables {
		packets[item.Counter.Name] = item.Counter.Packets
	}
	return Counts{Passed: packets["passed"], Dropped: packets["dropped"]}, err
}

// Lose makes every machine lose a share of the packets from the others. Zero
// ends every fault.
func (n *Network) Lose(percent int) error {
	for _, m := range n.Machines {
		if err := m.Drop(percent, n.Machines...); err != nil {
			return err
		}
	}
	return nil
}
