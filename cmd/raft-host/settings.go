package main

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/BurntSushi/toml"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/rafthost/raft-host/internal/base/textfile"
	"github.com/rafthost/raft-host/internal/client/cmdline"
)

const (
	maxConfigBytes = 1 << 20
	// setByConfig is the annotation of a flag whose value is from the --config file.
	setByConfig = "set by config"
)

// applySettings fills the flags that the command line left out, first from the
// environment and then from the --config file.
func applySettings(cmd *cobra.Command) error {
	if err := cmdline.ApplyEnvironment(cmd); err != nil {
		return err
	}
	flags := cmd.Flags()
	config := flags.Lookup("config")
	if config == nil {
		return nil
	}
	warnOfUnknownVariables(cmd)
	if file := config.Value.String(); file != "" {
		if err := applyConfig(flags, file); err != nil {
			return fmt.Errorf("%s: %w", file, err)
		}
	}
	return nil
}

// warnOfUnknownVariables does not refuse them, because Kubernetes sets several
// with this prefix for a service that is named raft-host.
func warnOfUnknownVariables(cmd *cobra.Command) {
	known := map[string]bool{}
	var visit func(*cobra.Command)
	visit = func(c *cobra.Command) {
		c.Flags().VisitAll(func(f *pflag.Flag) { known[cmdline.EnvName(f.Name)] = true })
		for _, sub := range c.Commands() {
			visit(sub)
		}
	}
	visit(cmd.Root())
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, cmdline.EnvPrefix) && !known[name] {
			fmt.Fprintf(cmd.ErrOrStderr(), "raft-host: ignoring %s, which belongs to no flag\n", name)
		}
	}
}

// applyConfig reads a TOML file whose keys are the names of flags.
func applyConfig(flags *pflag.FlagSet, file string) error {
	text, err := textfile.Read(file, maxConfigBytes)
	if err != nil {
		return err
	}
	var settings map[string]any
	if _, err := toml.Decode(text, &settings); err != nil {
		return err
	}
	spelt := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		name := strings.ToLower(strings.ReplaceAll(key, "_", "-"))
		flag := flags.Lookup(name)
		if flag == nil || name == "config" || name == "help" {
			return fmt.Errorf("unknown key %q: the keys are the names of this command's flags", key)
		}
		if other, twice := spelt[name]; twice {
			return fmt.Errorf("%q and %q are the same key", other, key)
		}
		spelt[name] = key
		if flag.Changed {
			continue
		}
		if err := cmp.Or(setFromTOML(flags, flag, settings[key]), flags.SetAnnotation(name, setByConfig, []string{key})); err != nil {
			return fmt.Errorf("key %q: %w", key, err)
		}
	}
	return nil
}

// setFromTOML gives a list flag an array's items, or a table's as NAME=VALUE.
func setFromTOML(flags *pflag.FlagSet, flag *pflag.Flag, value any) error {
	var items []string
	switch value := value.(type) {
	case string, int64, bool:
		return flags.Set(flag.Name, fmt.Sprint(value))
	case []any:
		for _, item := range value {
			text, ok := item.(string)
			if !ok {
				return fmt.Errorf("%v is not a string", item)
			}
			items = append(items, text)
		}
	case map[string]any:
		for _, name := range slices.Sorted(maps.Keys(value)) {
			text, ok := value[name].(string)
			if !ok {
				return fmt.Errorf("the value of %q is not a string", name)
			}
			items = append(items, name+"="+text)
		}
	default:
		return fmt.Errorf("%v is not a string, a whole number or a boolean", value)
	}
	list, ok := flag.Value.(pflag.SliceValue)
	if !ok {
		return fmt.Errorf("it takes one %s, not several", flag.Value.Type())
	}
	flag.Changed = len(items) > 0
	return list.Replace(items)
}
