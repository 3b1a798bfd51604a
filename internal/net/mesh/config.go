package mesh

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/transport"
)

const (
	maxNameBytes  = 63
	maxAddrBytes  = 300
	maxLabels     = 32
	maxLabelBytes = 2048 // all of a host's keys and values
	maxFounders   = 128
)

// Config describes a host to Open.
type Config struct {
	// Name is 1 to 63 bytes of printable UTF-8 without commas or '='.
	Name string
	// Advertise is the address that peers dial. The default is the
	// transport's. A wildcard gives way to the host's entry in Founders, or
	// else to the address that it last advertised.
	Advertise string
	// Labels are told to every host.
	Labels map[string]string
	// Supports is the most that the host speaks. Its level defaults to [level.Max].
	Supports level.Versions
	// Release is the version of the program, for people to read.
	Release string
	// FS and Dir locate the identity file. FS defaults to vfs.OS.
	FS  vfs.FS
	Dir string
	// Transport is closed by Close.
	Transport transport.Transport
	// Founders maps each founder's name to its address. Join lists addresses
	// of members. With neither, the host founds a cluster alone. Once it belongs
	// to one, both only give addresses at which to look for members that moved.
	Founders map[string]string
	Join     []string
	// Timeout is the election timeout, one second by default.
	Timeout time.Duration
	// LibraryCall, unless nil, reports whether a handler is the library's. Calls to
	// those have a budget that the application's cannot use up.
	LibraryCall func(name string) bool
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// checked returns a private copy of c with its defaults filled in.
func (c Config) checked() (Config, error) {
	if c.Transport == nil {
		return c, errors.New("a host needs a transport")
	}
	if c.Timeout < 0 {
		return c, fmt.Errorf("the election timeout %v is negative", c.Timeout)
	}
	if c.FS == nil {
		c.FS = vfs.OS
	}
	c.Advertise = cmp.Or(c.Advertise, c.Transport.Addr())
	c.Supports.Level = cmp.Or(c.Supports.Level, level.Max)
	c.Release = plain(c.Release, maxReleaseBytes)
	c.Timeout = cmp.Or(c.Timeout, time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.Labels, c.Founders, c.Join = maps.Clone(c.Labels), maps.Clone(c.Founders), slices.Clone(c.Join)
	return c, cmp.Or(CheckName(c.Name), checkAddr(c.Advertise), checkLabels(c.Labels))
}

// checkEntry checks Founders and Join, which matter only to a host with no cluster.
func (c Config) checkEntry() error {
	_, listed := c.Founders[c.Name]
	switch {
	case len(c.Founders) > maxFounders:
		return fmt.Errorf("%d founders are over the limit of %d: let the others join", len(c.Founders), maxFounders)
	case len(c.Founders) > 0 && len(c.Join) == 0 && !listed:
		return fmt.Errorf("host %q is not among the founders %q: list it, or let it join instead", c.Name, c.founderNames())
	}
	names := map[string]string{}
	for _, name := range c.founderNames() {
		addr, ok := c.Founders[name]
		if !ok {
			continue
		}
		if err := cmp.Or(CheckName(name), checkAddr(addr)); err != nil {
			return fmt.Errorf("founder %q: %w", name, err)
		}
		if other, taken := names[addr]; taken {
			return fmt.Errorf("founders %q and %q have the same address %q", other, name, addr)
		}
		names[addr] = name
	}
	for _, addr := range c.Join {
		if err := checkAddr(addr); err != nil {
			return fmt.Errorf("joining: %w", err)
		}
	}
	return nil
}

// founderNames returns, in order, with whom the host would found a cluster.
func (c Config) founderNames() []string {
	if len(c.Founders) == 0 && len(c.Join) == 0 {
		return []string{c.Name}
	}
	return slices.Sorted(maps.Keys(c.Founders))
}

// address chooses what to advertise, given what was advertised last.
func (c Config) address(last string) (string, error) {
	if !isWildcard(c.Advertise) {
		return c.Advertise, nil
	}
	for _, addr := range []string{c.Founders[c.Name], last} {
		if checkAddr(addr) == nil && !isWildcard(addr) {
			return addr, nil
		}
	}
	return "", fmt.Errorf("peers cannot dial %q: give an address to advertise", c.Advertise)
}

// handshakeTimeout bounds a dial and its handshake. It has a floor because those take
// several round trips and some arithmetic, however short elections are.
func (c Config) handshakeTimeout() time.Duration { return 2 * max(c.Timeout, time.Second) }

func isWildcard(addr string) bool {
	host, _, err := net.SplitHostPort(addr)
	return err == nil && (host == "" || net.ParseIP(host).IsUnspecified())
}

// CheckName returns an error unless name can be a host's.
func CheckName(name string) error {
	switch {
	case name == "":
		return errors.New("a host needs a name")
	case len(name) > maxNameBytes:
		return fmt.Errorf("a host name of %d bytes is over the limit of %d", len(name), maxNameBytes)
	case !printable(name):
		return fmt.Errorf("host name %q is not printable UTF-8", name)
	case strings.ContainsAny(name, ",="):
		return fmt.Errorf("host name %q has a comma or '='", name)
	}
	return nil
}

func checkAddr(addr string) error {
	switch {
	case addr == "":
		return errors.New("an address is empty")
	case len(addr) > maxAddrBytes:
		return fmt.Errorf("an address of %d bytes is over the limit of %d", len(addr), maxAddrBytes)
	case !printable(addr):
		return fmt.Errorf("address %q is not printable UTF-8", addr)
	}
	return nil
}

func checkLabels(labels map[string]string) error {
	if len(labels) > maxLabels {
		return fmt.Errorf("%d labels are over the limit of %d", len(labels), maxLabels)
	}
	size := 0
	for key, value := range labels {
		if size += len(key) + len(value); size > maxLabelBytes {
			return fmt.Errorf("the labels are over the limit of %d bytes in all", maxLabelBytes)
		}
		if key == "" {
			return fmt.Errorf("the label with value %q needs a key", value)
		}
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return fmt.Errorf("label %q=%q is not UTF-8", key, value)
		}
		for _, r := range key + value {
			if unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control) {
				return fmt.Errorf("label %q=%q has the control character %U", key, value, r)
			}
		}
	}
	return nil
}

func printable(s string) bool {
	return utf8.ValidString(s) && !strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsPrint(r) })
}
